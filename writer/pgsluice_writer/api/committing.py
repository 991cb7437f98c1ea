"""Runs a batch on a connection."""

from pgsluice_writer.commit.attempt import commit_batch, fail_batch
from pgsluice_writer.commit.execute import report_bug
from pgsluice_writer.commit.parser import server_for_tool
from pgsluice_writer.commit.parsing import parsed_without_values
from pgsluice_writer.commit.session import Session
from pgsluice_writer.commit.turn import Turn
from pgsluice_writer.forms.command import Command
