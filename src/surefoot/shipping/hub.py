"""Uploads an exported folder to the Hugging Face Hub, in one commit."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from surefoot.errors import InputError, RunError, first_line, log

_DECIDE_THE_MODEL = (
    "adapter_config.json adapter_model.* model*.safetensors* config.json generation_config.json score.safetensors "
    "chat_template.* tokenizer.* added_tokens.json special_tokens_map.json surefoot.json proof.json base_model.json "
    "training_record.json Modelfile"
)
"""Left over from an earlier upload, one of these would be loaded with the new files, or in their place."""


@dataclass
class Repository:
    name: str
    is_public: bool
    earlier_files: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name, re.ASCII):
            raise InputError(f"--push {self.name} is no repository's name. Give it as OWNER/NAME.")

    def open(self) -> None:
        """Creates the Hugging Face Hub repository for an upload, or checks the existing one."""
        from huggingface_hub import HfApi
        from huggingface_hub.errors import HfHubHTTPError

        api = HfApi()
        try:
            try:
                api.create_repo(self.name, private=not self.is_public)
                return
            except HfHubHTTPError as error:
                # A token may write to a repository that it could not have created.
                status = error.response.status_code
                if status != 409 and not (status == 403 and api.repo_exists(self.name)):
                    raise
            found = api.model_info(self.name)
        except Exception as error:  # The Hub's errors, and those of its HTTP client, have no common base.
            raise self._explained(error, "cannot be opened") from None
        if not found.private and not self.is_public:
            raise InputError(f"{self.name} exists and is public. Add --public, or give another name.")
        if found.private and self.is_public:
            log.warning(f"{self.name} exists and stays private. Its settings on the Hub can make it public.")
        self.earlier_files = [file.rfilename for file in found.siblings or ()]

    def upload(self, folder: Path) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
        operations: list[CommitOperationAdd | CommitOperationDelete] = []
        for name in self.earlier_files:
            if name not in files and "/" not in name and any(fnmatch(name, each) for each in _DECIDE_THE_MODEL.split()):
                operations.append(CommitOperationDelete(name))
        try:
            operations += [CommitOperationAdd(name, file) for name, file in files.items() if name[0] != "."]
            HfApi().create_commit(self.name, operations, commit_message="Upload a model trained with surefoot")
        except Exception as error:
            raise self._explained(error, "did not get the upload") from None
        log.info(f"Uploaded to {self.name} on the Hub.")

    def _explained(self, error: Exception, what: str) -> InputError | RunError:
        from huggingface_hub.errors import HFValidationError

        if isinstance(error, HFValidationError):
            return InputError(f"--push {self.name} is no repository's name. {first_line(error)}")
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            return InputError(
                f"The Hub does not let this token write to {self.name}. Check the owner's name, and give a token with "
                "write access in HF_TOKEN or with `hf auth login`."
            )
        return RunError(f"{self.name} on the Hub {what} ({first_line(error.__cause__ or error)}).")
