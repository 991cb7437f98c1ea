"""Judges, corrects and applies failed writes."""

from pgsluice_writer.retry.account import Account, Fate
from pgsluice_writer.retry.applying import Applier
from pgsluice_writer.retry.corrections import Corrections
from pgsluice_writer.retry.judging import Mode
from pgsluice_writer.retry.looking import Looker, Overwrites
from pgsluice_writer.retry.reading import Listed, Store
from pgsluice_writer.retry.stored import Stored
