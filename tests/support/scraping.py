"""Asks a service for its metrics and probes."""

import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def get(address, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{path}") as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as reply:
        with reply:
            return reply.code, reply.read().decode()
    except OSError:
        return None, ""


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def scrape(address):
    return samples(get(address, "/metrics")[1])
