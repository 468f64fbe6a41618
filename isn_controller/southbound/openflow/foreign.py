"""What the rules of others mean for ISN's.

ISN's routes lie beneath all rules but those of priority 0 and 1, and take only traffic between
NICs. That is not enough on a switch that others already forward through: routes would join hosts
that those rules keep apart, by VLAN or by list. Such a switch is left alone. Pins lie above many
rules, so each is checked by itself.
"""

from collections.abc import Container, Sequence

from isn_controller.southbound.openflow.addresses import NicAddresses
from isn_controller.southbound.openflow.rules import (
    ANY_PORT,
    ARP,
    CONTROLLER,
    ENTRY_PRIORITY,
    IPV4,
    ROUTE_TABLE,
    ForeignRule,
    Match,
)


class ForeignRules:
    """Those of one switch."""

    def __init__(self, rules: Sequence[ForeignRule], nics: NicAddresses) -> None:
        self.all = rules
        reached = [r for r in rules if r.table <= ROUTE_TABLE and r.eth_type in (0, IPV4, ARP)]
        #: Whether a packet that no rule of ours took would be sent somewhere.
        self.lie_beneath = any(_is_beneath(rule) and rule.outputs for rule in reached)
        self._between_nics = [
            rule
            for rule in reached
            if nics.any_within(rule.src, rule.src_mask) and nics.any_within(rule.dst, rule.dst_mask)
        ]
        self._above_routes = [
            rule
            for rule in self._between_nics
            if rule.table == 0 and rule.priority > ENTRY_PRIORITY and rule.eth_type != ARP
        ]

    def forwarding_rule(self, ports: Container[int], has_routes: bool) -> ForeignRule | None:
        """Return a rule by which others carry traffic between the topology's ports.

        Routes that are in place may be all that a job has. So they give way only to a rule that
        they hide, or to one that hides them all.
        """
        for rule in self._between_nics:
            if rule.src_port or rule.dst_port:  # an exception for one service
                continue
            if rule.in_port and rule.in_port not in ports:
                continue
            delivers = any(port == ANY_PORT or port in ports for port in rule.outputs)
            if has_routes:
                takes_all = rule.table == 0 and not rule.narrow and rule.eth_type != ARP
                if delivers and (_is_beneath(rule) or takes_all):
                    return rule
            elif delivers or CONTROLLER in rule.outputs:
                return rule
        return None

    @property
    def may_be_hidden(self) -> bool:
        return bool(self._above_routes)

    def hidden_by(self, pin: Match) -> ForeignRule | None:
        """Return a rule that would lose packets to a pin."""
        for rule in self._above_routes:
            if (
                rule.priority <= pin.priority
                and not (rule.src ^ pin.src) & rule.src_mask
                and not (rule.dst ^ pin.dst) & rule.dst_mask
                and _may_agree(rule.protocol, pin.protocol)
                and _may_agree(rule.src_port, pin.src_port)
                and _may_agree(rule.dst_port, pin.dst_port)
            ):
                return rule
        return None


def _is_beneath(rule: ForeignRule) -> bool:
    return rule.table == 0 and rule.priority <= ENTRY_PRIORITY


def _may_agree(a: int, b: int) -> bool:
    return not a or not b or a == b
