"""Makes documents with the libraries that real programs use for that."""

import io


def pdf(*pages, password=None):
    """A page that is None has only a drawing."""
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(file := io.BytesIO(), encrypt=password)
    for page in pages:
        canvas.rect(10, 10, 50, 50)
        for number, line in enumerate((page or "").splitlines()):
            canvas.drawString(70, 780 - 14 * number, line)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def word(*paragraphs, rows=()):
    import docx
    from PIL import Image

    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    document.add_picture(picture)
    if rows:
        table = document.add_table(0, len(rows[0]))
        for row in rows:
            for cell, text in zip(table.add_row().cells, row, strict=True):
                cell.text = text
    document.save(file := io.BytesIO())
    return file.getvalue()
