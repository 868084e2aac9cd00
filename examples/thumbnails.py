"""Resizes photos in worker processes. As a script, it sends photos and saves the results."""

import sys
from io import BytesIO
from pathlib import Path

from PIL import Image, UnidentifiedImageError

import mqkit

# A photo over the broker's size limit is sent through the blob store automatically.
photos = mqkit.Queue("photos", bytes, results=3600)

app = mqkit.App()


@app.handler(photos, max_runtime=60)
def create_thumbnail(message: mqkit.Message[bytes]) -> bytes:
    try:
        image = Image.open(BytesIO(message.payload))
    except UnidentifiedImageError:
        raise mqkit.Reject("not an image") from None  # Not retryable.
    image.thumbnail((128, 128))
    image.convert("RGB").save(thumbnail := BytesIO(), "JPEG")
    return thumbnail.getvalue()


def main(paths: list[Path]) -> None:
    with mqkit.connect() as broker:
        receipts = broker.producer(photos).send_batch(path.read_bytes() for path in paths)
        for path, receipt in zip(paths, receipts, strict=True):
            try:
                thumbnail = receipt.result(timeout=120)
            except mqkit.TaskFailed as failure:
                print(f"{path}: {failure.reason}")
            else:
                (output_path := path.with_suffix(".thumb.jpg")).write_bytes(thumbnail)
                print(f"{path}: {output_path}")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
