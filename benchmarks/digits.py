"""`python -m benchmarks.digits URL MODEL...`: does a classifier of the real digits recognise what a model draws?"""

import base64
import io
import sys

import numpy as np
import openai
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from modeling.kinds.image.report import FIRST_SEED


def main(url: str, *models: str) -> None:
    client, classifier = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), SVC().fit(*load_digits(return_X_y=True))
    for model in models:
        right = []
        for turn in range(50):
            seed = {"seed": FIRST_SEED + 10 * turn}
            reply = client.images.generate(model=model, prompt=str(turn % 10), n=10, extra_body=seed)
            pictures = [Image.open(io.BytesIO(base64.b64decode(item.b64_json or ""))) for item in reply.data or []]
            right += list(classifier.predict(np.array(pictures).reshape(10, -1) / 255 * 16) == turn % 10)
        print(f"{model}: {np.mean(right):.1%} of {len(right)} pictures are named right.")


if __name__ == "__main__":
    main(*sys.argv[1:])
