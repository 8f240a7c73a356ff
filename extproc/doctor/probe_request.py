"""Sends a small request through a gateway, and asks the sidecar what became of it."""

import asyncio
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from extproc.doctor.findings import Finding, not_checked, problem
from extproc.doctor.http import Reply, base_url, call
from extproc.doctor.objects import Json, dig
from extproc.exchange.headers import MODEL, REQUEST_ID

RECORD_POLLS = 10
POLL_SECONDS = 0.2
SUBJECT = "trial request"

_LOOK_AT_THE_CLUSTER = (
    "Check that the sidecar is running. `extproc doctor` without --url checks the policies."
)
_ADVICE = {
    **dict.fromkeys((400, 404), "Check the URL and --host, and name a chat model with --model."),
    **dict.fromkeys((401, 403), "Give a key that may use this model with --api-key."),
    429: "The tenant is at a limit, or the servers are full. Try later.",
}


@dataclass(frozen=True)
class ProbeRequest:
    """Where and as whom to send the request, and where to look up its record."""

    url: str
    host: str | None
    api_key: str | None
    model: str | None
    admin_url: str | None
    admin_token: str | None

    async def run(self, requests: int) -> list[Finding]:
        """Sends that many requests, or fewer if one shows a problem. Gives the last one's findings."""
        findings: list[Finding] = []
        try:
            model = self.model or await self._first_model()
            if isinstance(model, Finding):
                return [model]
            for _ in range(requests):
                findings = await self._try(model)
                if any(each.verdict == "problem" for each in findings):
                    break
        except OSError as error:
            return [problem(SUBJECT, f"The gateway gave {error}", "Check --url, and that Envoy is running.")]
        return findings

    async def _first_model(self) -> str | Finding:
        reply = await self._call_gateway("/v1/models")
        listed = dig(reply.body, "data")
        if isinstance(listed, list) and listed and (name := dig(listed[0], "id")):
            return str(name)
        if reply.status != 200:
            return _refused("GET /v1/models", reply)
        return problem(SUBJECT, "The gateway lists no model.", "Check that a pool has a ready pod.")

    async def _try(self, model: str) -> list[Finding]:
        # In shadow mode the reply has none of our headers, so the record is found by this.
        agent = f"extproc-doctor/{secrets.token_hex(6)}"
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        reply = await self._call_gateway("/v1/chat/completions", body, agent)
        if reply.status != 200:
            return [_refused(f"A chat request for {model}", reply)]
        seen = MODEL in reply.headers
        record, why_none = await self._find_record(agent, reply.headers.get(REQUEST_ID, "") if seen else "")
        if record:
            return list(judge(record))
        if seen:
            return [
                Finding("ok", SUBJECT, f"It went through the sidecar to {reply.headers[MODEL]}."),
                not_checked(SUBJECT, f"Whether it was steered and counted: {why_none}"),
            ]
        if not self.admin_url:
            text = "Whether it was billed. The sidecar left no mark, which is right only in shadow mode"
            return [not_checked(SUBJECT, f"{text}: {why_none}")]
        text = "A model answered, but the sidecar left no mark on the request, so it went unbilled."
        return [
            problem(SUBJECT, text, _LOOK_AT_THE_CLUSTER),
            not_checked(SUBJECT, f"Its record, which in shadow mode is the only mark: {why_none}"),
        ]

    async def _find_record(self, agent: str, request_id: str) -> tuple[Json | None, str]:
        if not self.admin_url:
            return None, "give --admin-url and --admin-token."
        query = {"id": request_id, "state": "finished", "limit": "1000", "bodies": "false"}
        for _ in range(RECORD_POLLS):
            try:
                reply = await call(f"{base_url(self.admin_url)}/requests", self.admin_token, {}, params=query)
            except OSError as error:
                return None, f"the admin listener gave {error}"
            if not isinstance(records := dig(reply.body, "records"), list):
                return None, f"the admin listener answered {reply}"
            if mine := [record for record in records if dig(record, "user_agent") == agent]:
                return mine[0], ""
            await asyncio.sleep(POLL_SECONDS)
        return None, "the recorder at --admin-url has none. It may be off, or another installation's."

    async def _call_gateway(
        self, path: str, body: Json | None = None, agent: str = "extproc-doctor"
    ) -> Reply:
        headers = {"user-agent": agent} | ({"host": self.host} if self.host else {})
        return await call(base_url(self.url).removesuffix("/v1") + path, self.api_key, headers, json=body)


def judge(record: Json) -> Iterator[Finding]:
    """Says whether a request that succeeded was steered and counted, from the recorder's record of it."""
    pick = record["pick"]
    served = record["endpoint"]
    usage = record["usage"]
    if not dig(pick, "candidates"):
        yield not_checked(SUBJECT, "Whether it was steered: the sidecar only meters, and made no pick.")
    elif served == pick["endpoint"]:
        yield Finding("ok", SUBJECT, f"It was steered to {served}, picked from {pick['considered']}.")
    else:
        fix = "Give the route an endpoint override, and a Service that selects every pod of the pool."
        if served in pick["fallbacks"]:
            fix += " If it has both, the pick failed and Envoy retried: read that pod's log."
        yield problem(SUBJECT, f"The sidecar picked {pick['endpoint']}, but {served} answered.", fix)
    if dig(usage, "source") == "reported":
        counts = f"{usage['input']} input and {usage['output']} output tokens"
        yield Finding("ok", SUBJECT, f"It was counted: {counts} for the tenant {record['tenant']}.")
    else:
        text = "Its tokens were only estimated." if usage else "Its tokens were not counted."
        yield problem(
            SUBJECT, text, "The server must report `usage`, and Envoy must stream us the reply's body."
        )


def _refused(what: str, reply: Reply) -> Finding:
    return problem(SUBJECT, f"{what} got {reply}", _ADVICE.get(reply.status, _LOOK_AT_THE_CLUSTER))
