"""Runs inside a lab. For each line of input, it prints what the controller says, or null."""

import json
import os
import sys

from isn_controller.errors import UnavailableError
from isn_tools.client import Client

client = Client(os.environ["ISN_CONTROLLER"])
QUESTIONS = {
    "flows": client.flows,
    "explain": lambda job, seconds: client.explain(job, float(seconds)),
    "links": lambda: client.links()["links"],
    "cabling": lambda: [cable.state for cable in client.call("ListNeighbours").cables],
    "forwarding": lambda: all(s.forwarding for s in client.call("ListSwitches").switches),
}
for line in sys.stdin:
    question, *arguments = line.split()
    try:
        print(json.dumps(QUESTIONS[question](*arguments)), flush=True)
    except UnavailableError:
        print("null", flush=True)
