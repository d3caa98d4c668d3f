"""train_neural.py, which prints each image that it loads, and gets $SIGNAL at image $DIE_AT."""

import os
import signal

import train_neural as script


class DyingImages(script.Images):
    def load(self, index, rng):
        if index == int(os.environ.get("DIE_AT", -1)):
            signal.raise_signal(int(os.environ["SIGNAL"]))
        os.write(1, f"{index}\n".encode())
        return super().load(index, rng)


if __name__ == "__main__":
    script.Images = DyingImages
    script.main()
