"""Which failed requests are tried again, and when."""

import errno
import re
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

import tenacity

from fluximport.errors import CheckpointError
from fluximport.storage.messages import about

Result = TypeVar("Result")

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.1
LONGEST_WAIT_SECONDS = 300
# By name, since the packages that define them are optional.
_CREDENTIAL_ERRORS = {
    *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "SSOError", "TokenRetrievalError"),
    *("DefaultCredentialsError", "ClientAuthenticationError"),
}
_ANONYMOUS = 'To read a public bucket without credentials, pass storage_options={{"{}": {}}} or set {}.'
_ADVICE = {
    ("s3", "s3a"): _ANONYMOUS.format("anon", "True", "FSSPEC_S3_ANON=true"),
    ("gs", "gcs"): _ANONYMOUS.format("token", '"anon"', "FSSPEC_GS_TOKEN=anon"),
    ("http", "https"): 'If it needs a login, pass storage_options={"headers": {"Authorization": ...}}.',
}


class BadAnswer(Exception):
    """An HTTP answer with an error status."""

    def __init__(self, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
        super().__init__(f"the server answered {status} {reason}")
        self.status, self.headers = status, headers


def with_retries(name: str, request: Callable[[], Result]) -> Result:
    """Make a request about the file `name`, and make it again for as long as its failure may pass."""

    def may_pass(error: BaseException) -> bool:
        is_failed_request = isinstance(error, Exception) and not isinstance(error, CheckpointError | FileNotFoundError)
        return is_failed_request and _final_cause(name, error) is None

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=_seconds_to_wait,
        sleep=time.sleep,
        reraise=True,
    )
    try:
        return retrying(request)
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", name) from None
    except Exception as error:
        cause = _final_cause(name, error) or f"gave up after {ATTEMPTS} attempts ({_reason(error)})"
        raise CheckpointError(about(name, cause)) from error


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    """Twice as long as the last time, or as long as the server asks."""
    error = state.outcome.exception() if state.outcome else None
    asked = _retry_after(error) if error else 0
    return max(asked, tenacity.wait_exponential(FIRST_WAIT_SECONDS)(state))


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of any client."""
    return _answer(error)[0]


def _final_cause(name: str, error: BaseException) -> str | None:
    """Why another attempt is of no use. Clients raise errors of their own kinds, so an unknown one may pass."""
    status = status_of(error)
    protocol = name.rpartition("::")[2].partition("://")[0]
    advice = next((f" {text}" for protocols, text in _ADVICE.items() if protocol in protocols), "")
    if any(kind.__name__ in _CREDENTIAL_ERRORS for each in _causes(error) for kind in type(each).__mro__):
        return f"found no credentials ({_reason(error)}).{advice}"
    # gcsfs marks a 403 only by its message.
    if status in (401, 403) or isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return f"access was denied ({_reason(error)}).{advice}"
    if isinstance(error, TypeError):
        return f"its client refused the request ({_reason(error)}). Check storage_options."
    if status is not None and 300 <= status < 500 and status not in (408, 429):
        return _reason(error)
    if (asked := _retry_after(error)) > LONGEST_WAIT_SECONDS:
        return f"{_reason(error)}, and asks for a wait of {asked:.0f} seconds. Try again then."
    return None


def _reason(error: BaseException) -> str:
    # The client's message may repeat the URL, signature and all.
    return " ".join(re.sub(r"\?[^\s'\"]*", "", str(error)).split()) or type(error).__name__


def _causes(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def _answer(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The status and the headers, from where aiohttp, botocore, httpx and gcsfs keep them."""
    for each in _causes(error):
        response = getattr(each, "response", None)
        if isinstance(response, dict) and (found := response.get("ResponseMetadata")):
            return found.get("HTTPStatusCode"), found.get("HTTPHeaders", {})
        # aiohttp gives a broken transfer a `code` too, which no server sent.
        own = "code" if type(each).__module__.startswith("gcsfs") else "status"
        for holder, attribute in ((response, "status_code"), (each, own)):
            if isinstance(status := getattr(holder, attribute, None), int):
                return status, getattr(holder, "headers", None) or {}
    return None, {}


def _retry_after(error: BaseException) -> float:
    """The seconds that the server asks a client to wait: in `Retry-After`, or else in `RateLimit` as the Hub does."""
    status, headers = _answer(error)
    value = headers.get("retry-after", "").strip()
    if not value and status == 429:
        # Each quota is written as `"name";r=0;t=55`: what remains of it, and the seconds until it is renewed.
        quotas = [dict(re.findall(r"\b([rt])=([0-9]+)", quota)) for quota in headers.get("ratelimit", "").split(",")]
        spent = [quota for quota in quotas if quota.get("r") == "0"] or quotas
        return max(float(quota.get("t", 0)) for quota in spent)
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    date = parsedate_tz(value)
    return mktime_tz(date) - time.time() if date and date[0] <= 9999 else 0
