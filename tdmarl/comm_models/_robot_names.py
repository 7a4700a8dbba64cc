"""The names of the inputs and outputs of an exported robot's program."""

from tdmarl.comm_models._link import Link

STATE, NEXT_STATE, SLOT = "state", "next_state", "slot"


def packets(link: Link) -> str:
    """The input with the packets that have arrived."""
    return f"packets_from_{link.from_name}"


def senders(link: Link) -> str:
    """The input with the slots of their senders."""
    return f"senders_from_{link.from_name}"


def packet(link: Link) -> str:
    """The output with the packet to send."""
    return f"packet_to_{link.to_name}"
