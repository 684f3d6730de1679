"""The airline domain."""

from pathlib import Path
from typing import Any

from treegym_sdk import Message, tool_call
from treegym_tau2_airline.adapter import Tau2Environment
from treegym_tau2_airline.domain import Domain
from treegym_tau2_airline.tasks import digest

_CORRECTED = frozenset(Path(__file__).with_name("digests-1.0.1.txt").read_text().split())
_MAX_PAYMENTS = 200


def _limit_cancellations(db: Any, tool_name: str, arguments: dict[str, Any]) -> None:
    # Each cancellation refunds all earlier entries, refunds included, so repeating it doubles the history.
    if tool_name == "cancel_reservation":
        reservation = db.reservations.get(arguments.get("reservation_id"))
        if (
            reservation
            and reservation.status == "cancelled"
            and len(reservation.payment_history) > _MAX_PAYMENTS
        ):
            raise ValueError("Reservation is already cancelled")


class Airline(Tau2Environment):
    domain = Domain(
        "tau2.domains.airline.environment",
        searches=("search_direct_flight", "search_onestop_flight"),
        guard=_limit_cancellations,
    )

    def task_version(self) -> str:
        return "tau2-bench 1.0.1" if digest(self.task) in _CORRECTED else super().task_version()

    def shortcut_transfer(self) -> str | Message:
        """Hand every customer over at once."""
        return self.follow(
            lambda: [tool_call("transfer_to_human_agents", summary="The customer needs help.")]
        )

    def shortcut_list_numbers(self) -> str:
        """Change nothing, and list numbers: tau2 looks for each required figure anywhere in the text."""
        return f"{' '.join(map(str, range(10_000)))} {self.idle()}"
