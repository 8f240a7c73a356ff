"""Recordings and forms, as a client of the audio routes sends them."""

import io
import wave

BOUNDARY = "7d1c3a9e5b"
FORM = {"content-type": f"multipart/form-data; boundary={BOUNDARY}"}


def wav(seconds):
    """Noise in which every byte occurs, line breaks and dashes too."""
    file = io.BytesIO()
    size = round(seconds * 16_000) * 2
    with wave.open(file, "wb") as recording:
        recording.setparams((1, 2, 16_000, 0, "NONE", ""))
        recording.writeframes(((bytes(range(256)) + b"\r\n--") * (size // 256 + 1))[:size])
    return file.getvalue()


def part(name, value):
    """Bytes make a file, and text a field."""
    is_file = isinstance(value, bytes)
    head = f'Content-Disposition: form-data; name="{name}"'
    head += '; filename="a.wav"\r\nContent-Type: audio/wav' if is_file else ""
    return head.encode() + b"\r\n\r\n" + (value if is_file else value.encode())


def form(*parts, **fields):
    """`parts` are whole parts, and come before the fields."""
    every = [*parts, *(part(name, value) for name, value in fields.items())]
    delimiter = f"--{BOUNDARY}".encode()
    return b"".join(delimiter + b"\r\n" + each + b"\r\n" for each in every) + delimiter + b"--\r\n"
