"""`helm test`: checks that the service at the given URL detects trees on the given back end."""

import json
import os
import sys
from urllib.request import Request, urlopen

import simplejpeg

from crowncount.engines.probe import draw_canopy

url, backend = sys.argv[1:]
image = simplejpeg.encode_jpeg(draw_canopy(640, 640, seed=0), 90)
headers = {"Authorization": "Bearer " + os.environ["CROWNCOUNT_ADMIN_KEY"].strip(), "Content-Type": "image/jpeg"}
with urlopen(Request(url + "/v1/detect", image, headers), timeout=60) as response:
    result = json.load(response)
model = result["model"]
print(f"{model['name']} {model['version']} found {result['count']} trees in a synthetic canopy, on {model['backend']}.")
if model["backend"] != backend:
    sys.exit(f"The back end should be {backend}.")
