"""Draws the example's input. Usage: python draw.py FOLDER"""

import json
import math
import sys
from pathlib import Path

from PIL import Image, ImageDraw


def clock(pen):
    pen.ellipse((60, 60, 420, 420), fill="white", outline="black", width=14)
    for hour in range(1, 13):
        angle = hour * math.pi / 6
        place = 240 + 135 * math.sin(angle), 240 - 135 * math.cos(angle)
        pen.text(place, str(hour), fill="black", anchor="mm", font_size=40)
    pen.line((170, 195, 240, 240, 335, 175), fill="black", width=9)


def traffic_light(pen):
    pen.rectangle((228, 380, 252, 480), fill="gray")
    pen.rounded_rectangle((175, 50, 305, 390), 20, fill="black")
    for row, colour in enumerate(("red", "orange", "limegreen")):
        pen.circle((240, 115 + 105 * row), 44, fill=colour)


folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
with open(folder / "photos.jsonl", "w", encoding="utf-8") as records:
    for number, (draw, caption) in enumerate([(clock, "Ten past ten"), (traffic_light, "Stop")]):
        image, name = Image.new("RGB", (480, 480), "skyblue"), f"{draw.__name__}.jpg"
        draw(ImageDraw.Draw(image))
        image.save(folder / name)
        print(json.dumps({"id": number, "caption": caption, "image": name}), file=records)
