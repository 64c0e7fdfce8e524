"""One commit of a repository on the Hugging Face hub, read through the hub client's cache.

The cache remembers which commit a branch stood for, and a start without the hub takes that one. The client moves this
note whenever it fetches any file by the branch's name, so files are fetched by commit here, and the note is moved only
when the new commit can be served.
"""

import contextlib
import logging
import re
import secrets
from pathlib import Path

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import validate_repo_id

from inferd.errors import StartupError

log = logging.getLogger("inferd")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PROBE = "config.json"
# Otherwise the client asks the hub for a list of programs, and reports which of them it finds in the environment.
constants.HF_HUB_DISABLE_TELEMETRY = True


class Snapshot:
    def __init__(self, repository: str, revision: str | None, download_dir: str | None) -> None:
        self._repository, self._revision = repository, revision or "main"
        try:
            validate_repo_id(repository)
        except errors.HFValidationError as error:
            raise self._explain(error, _PROBE) from error
        if not self._revision.isprintable() or {"", ".", ".."} & set(self._revision.split("/")):
            raise StartupError(f"--revision {revision!r} is no name of a branch, a tag or a commit")
        self._cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
        self._root = self._cache / f"models--{repository.replace('/', '--')}"
        self._note = self._root / "refs" / self._revision
        self.offline_cause: str | None = None
        """Why what the cache holds is all there is. A hub that is only busy or failing is asked again for each file."""
        self.commit = self._resolve()
        self.folder = self._root / "snapshots" / self.commit

    @property
    def is_remembered(self) -> bool:
        """Whether a start without the hub would take this commit."""
        return self._remembered() == self.commit

    def remember(self) -> None:
        unfinished = self._note.with_name(f"{self._note.name}.{secrets.token_hex(4)}.tmp")
        with contextlib.suppress(OSError):  # A cache that cannot be written keeps its old commit.
            unfinished.write_text(self.commit)
            unfinished.replace(self._note)

    def fetch(self, name: str) -> None:
        """Puts a file into `folder` if the repository has it. A failure of the hub is an error, never an absence."""
        known_absent = self._root / ".no_exist" / self.commit / name
        if self.offline_cause or (self.folder / name).is_file() or known_absent.exists():
            return
        if not self._download(name, self.commit):
            with contextlib.suppress(OSError):  # The client makes this note too, but not of a mirror's plain 404.
                known_absent.parent.mkdir(parents=True, exist_ok=True)
                known_absent.touch()

    def _resolve(self) -> str:
        remembered = self._remembered()
        if remembered is None:
            self._download(_PROBE, self._revision)
            if commit := self._remembered():
                return commit
            raise StartupError(f"{self._repository!r} is no folder, and has no {_PROBE} on the hub")
        try:
            commit = get_hf_file_metadata(hf_hub_url(self._repository, _PROBE, revision=self._revision)).commit_hash
        except errors.RemoteEntryNotFoundError as error:  # A repository may hold a tokenizer alone.
            commit = error.response.headers.get("X-Repo-Commit")
        except errors.RevisionNotFoundError as error:
            raise self._explain(error, _PROBE) from error
        except Exception as error:  # The hub's client passes on whatever its HTTP library raises.
            commit = None
            if isinstance(error, errors.RepositoryNotFoundError) or not isinstance(error, errors.HfHubHTTPError):
                self.offline_cause = _cause(error)
            if not isinstance(error, errors.OfflineModeIsEnabled):
                log.warning("Using the cached commit %s of %s, since %s.", remembered, self._repository, _cause(error))
        return commit if commit and _COMMIT.fullmatch(commit) else remembered

    def _remembered(self) -> str | None:
        if _COMMIT.fullmatch(self._revision):
            is_cached = any((self._root / part / self._revision).is_dir() for part in ("snapshots", ".no_exist"))
            return self._revision if is_cached else None
        try:
            commit = self._note.read_text(errors="replace").strip()
        except OSError:
            return None
        return commit if _COMMIT.fullmatch(commit) else None

    def _download(self, name: str, revision: str) -> bool:
        """False if the repository lacks the file."""
        try:
            hf_hub_download(self._repository, name, revision=revision, cache_dir=self._cache)
        except Exception as error:  # Its storage libraries' errors come through too.
            cause = _real(error)
            is_404 = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
            if is_404 and not isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
                return False
            raise self._explain(error, name) from error
        return True

    def _explain(self, error: Exception, name: str) -> StartupError:
        repository = self._repository
        if isinstance(error, errors.GatedRepoError):
            return StartupError(f"{repository!r} is gated: accept its terms on the hub and set HF_TOKEN")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return StartupError(f"{repository!r} is neither a folder nor a model that the hub shows you")
        if isinstance(error, errors.RevisionNotFoundError):
            return StartupError(f"{repository!r} has no revision {self._revision!r} on the hub")
        cause = _real(error)
        if self._remembered() is None:
            return StartupError(f"{repository!r} is no folder and is not cached in {self._cache}, and {_cause(cause)}")
        return StartupError(
            f"cannot fetch {name} of {repository!r}: {_cause(cause)}. "
            "Try again, or set HF_HUB_OFFLINE=1 to start from what is cached"
        )


def _real(error: Exception) -> BaseException:
    """The client reports every failed request as a file that is not cached, with the real error as its cause."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered with status {error.response.status_code}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return f"the request to the hub failed ({' '.join(str(error).split()) or type(error).__name__})"
