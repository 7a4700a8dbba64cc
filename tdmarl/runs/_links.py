"""Other link settings for a trained policy."""

from collections.abc import Iterator, Mapping

from tdmarl.comm_models import MESSAGES, Link, SuperAgent
from tdmarl.config import bits_each, changed_link
from tdmarl.errors import UsageError, chosen


def links_of(policy: SuperAgent) -> Iterator[Link]:
    """Those of its substitutes too."""
    return (part for part in policy.modules() if isinstance(part, Link))


def retune(policy: SuperAgent, changes: Mapping[str, object], messages: str = "on") -> None:
    """Change the named settings of all links.

    A link never sends more bits than it was trained with, since its listeners couldn't read them.
    """
    messages = chosen("messages", messages, MESSAGES)
    if not changes and messages == "on":
        return
    if not any(links_of(policy)):
        raise UsageError(
            "this policy sends no messages, so it has no link to change; train one with a channel "
            "in comm"
        )
    heard = {(x.sender, g) for g, actor in policy.actors.items() for x in actor.links}
    heard -= {(g, g) for g, actor in policy.actors.items() if actor.slots == 1}
    for link in links_of(policy):
        settings = changed_link(link.settings, changes)
        if "bits" in changes:
            packets = max(1, sum(sender == link.sender for sender, _ in heard))
            limits = link.bits, settings.bits and bits_each(settings.bits, packets)
            settings = changed_link(settings, {"bits": min(filter(None, limits), default=None)})
        link.tune(settings)
        link.messages = messages


def without_chance(policy: SuperAgent, *, keeps_losses: bool = False) -> None:
    """For export, as a real link has faults of its own: no noise, and the shortest delay."""
    for link in links_of(policy):
        changes = {"noise": 0.0, "delay": link.shortest_delay, "loss": link.loss * keeps_losses}
        link.tune(changed_link(link.settings, changes))
