"""Bounds on input, far above real use, so that a wrong file is refused before it fills the memory."""

MAX_FILE_BYTES = 512 * 2**20
MAX_RECORDS = 2_000_000
MAX_RECORD_CHARACTERS = 1_000_000
MAX_XML_TAGS = 2_000_000
MAX_NESTING = 64
MAX_COLUMNS = 2_000
MAX_CLIENTS = 1_000
MAX_CANARIES = 100_000
