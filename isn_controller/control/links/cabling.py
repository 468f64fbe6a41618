"""The cabling that LLDP shows, beside that of the topology."""


class Cabling:
    def __init__(self) -> None:
        #: By link: the "node:port" that its port really leads to, where the topology differs.
        self.miswired: dict[int, str] = {}
        #: The cables that LLDP has shown to be as the topology says.
        self.confirmed: set[int] = set()
