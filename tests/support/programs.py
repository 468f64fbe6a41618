"""The four commands' parsers, by name."""

import isn_agent.cli
import isn_lab.cli
import isn_tools.cli.main
import synccl.cli.main

PROGRAMS = {
    "isn": isn_tools.cli.main.build_app(),
    "isn-agent": isn_agent.cli.app,
    "isn-lab": isn_lab.cli.app,
    "synccl": synccl.cli.main.app,
}
