"""Asking a server on loopback."""

from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families


def get(url, tls=None, **options):
    """Return the status and the text."""
    opener = build_opener(ProxyHandler({}), HTTPSHandler(context=tls))
    try:
        response = opener.open(Request(url, **options), timeout=30)
    except HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.read().decode()


def samples(text):
    """Return metrics by their name and the values of their labels, in the labels' order by name."""
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
