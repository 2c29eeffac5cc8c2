"""The text of a Word file, with its tables, text boxes and footnotes."""

import io
import zipfile

import mammoth

from pipeline.core.errors import BadRecord, describe
from pipeline.core.log import size
from pipeline.documents.html import text_of_html


def text_of_word(data: bytes, most_bytes: int) -> str:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [each for each in archive.infolist() if "/media/" not in each.filename]
        if sum(each.file_size for each in members) > most_bytes:
            limit = size(most_bytes)
            raise BadRecord(f"Unpacked, the file is larger than limits.record_bytes, {limit}.")
        converted = mammoth.convert_to_html(
            io.BytesIO(data),
            convert_image=lambda image: [],
            include_embedded_style_map=False,
            external_file_access=False,
        )
    except (BadRecord, MemoryError):
        raise
    except Exception as error:  # A damaged archive can make its readers raise almost anything.
        raise BadRecord(f"The Word file is damaged, or is no .docx: {describe(error)}") from None
    return text_of_html(converted.value)
