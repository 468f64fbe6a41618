"""Reading routers by SNMP. Nothing is ever written to them."""
