"""The patron's tools: the library's app. It shares the desk's database, and sees the caller's account."""

from tau2.environment.toolkit import ToolKitBase, ToolType, is_tool

from treegym_tau2_library.records import LibraryDB, Request, RequestKind


class AppTools(ToolKitBase):
    db: LibraryDB

    @is_tool(ToolType.READ)
    def list_requests(self) -> list[Request]:
        """List what is waiting for you to confirm, pay or acknowledge in the library app."""
        return [
            request
            for request in self.db.requests.values()
            if request.patron_id == self.db.visit.caller_id and request.status == "waiting"
        ]

    @is_tool(ToolType.WRITE)
    def confirm(self, request_id: str) -> str:
        """Confirm a change, given its id from list_requests."""
        request = self._complete(request_id, "confirm")
        if hold := self.db.holds.get(request.record_id):
            hold.status = "active"
        if loan := self.db.loans.get(request.record_id):
            loan.status = "requested"
        return f"Confirmed: {request.title}."

    @is_tool(ToolType.WRITE)
    def pay(self, request_id: str) -> str:
        """Pay a fine with your saved card, given its id from list_requests."""
        request = self._complete(request_id, "pay")
        self.db.fines[request.record_id].status = "paid"
        return f"Paid {request.detail} for {request.title}."

    @is_tool(ToolType.WRITE)
    def acknowledge(self, request_id: str) -> str:
        """Acknowledge a notice, given its id from list_requests."""
        return f"Acknowledged: {self._complete(request_id, 'acknowledge').title}."

    def _complete(self, request_id: str, kind: RequestKind) -> Request:
        request = next((request for request in self.list_requests() if request.id == request_id), None)
        if request is None:
            raise ValueError(f"Nothing is waiting under {request_id!r:.40}: see list_requests")
        if request.kind != kind:
            raise ValueError(f"This request is one to {request.kind}")
        request.status = "done"
        return request
