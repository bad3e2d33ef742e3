"""`flower-superlink`, with a login on its control API. Without one, any local user could submit code."""

import os
import secrets
from collections.abc import Sequence

from fedsim.flower import private
from fedsim.runtime.environment import CONTROL_TOKEN

Metadata = Sequence[tuple[str, str | bytes]]


def token_login(token: str) -> object:
    class TokenLogin(private.NoOpControlAuthnPlugin):
        def validate_tokens_in_metadata(self, metadata: Metadata) -> tuple[bool, object]:
            given = str(dict(metadata).get(private.ACCESS_TOKEN_KEY, ""))
            if not secrets.compare_digest(given.encode(), token.encode()):
                return False, None
            return super().validate_tokens_in_metadata(metadata)

        def refresh_tokens(self, metadata: Metadata) -> tuple[None, None]:
            return None, None

    return TokenLogin()


if __name__ == "__main__":
    # Flower chooses among the logins of its commercial edition only.
    private.replace("load_control_authn_plugin", lambda: token_login(os.environ.pop(CONTROL_TOKEN)))
    private.flower_superlink()
