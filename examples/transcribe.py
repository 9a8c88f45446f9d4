"""Transcribe English speech with wav2vec 2.0: text, word times and subtitles.

python examples/transcribe.py talk.wav --lm model.arpa --hotwords names.txt --subtitles talk.srt

It needs the speech extra. The acoustic model is downloaded on the first run.
"""

import argparse
import html
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.signal import resample_poly

from nopad import Ragged
from nopad.decoding import CTCDecoder, NgramModel, Word
from nopad.extras import require

# In frames. Attention's memory grows with the square of the length, so long audio is cut up.
CHUNK, CONTEXT = 1000, 100
CUE_LETTERS, CUE_SECONDS, CUE_PAUSE = 42, 6.0, 0.8


class Recogniser:
    def __init__(self, name: str) -> None:
        from transformers import AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

        self.model = AutoModelForCTC.from_pretrained(name).requires_grad_(False)
        self.features = AutoFeatureExtractor.from_pretrained(name)
        config, tokenizer = self.model.config, AutoTokenizer.from_pretrained(name)
        self.labels = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
        self.blank, self.hop = config.pad_token_id, config.inputs_to_logits_ratio
        self.rate = self.features.sampling_rate

    def logits(self, audio: np.ndarray) -> np.ndarray:
        """Each chunk is heard with some context on both sides, whose frames are dropped."""
        chunks = [np.zeros((0, len(self.labels)), np.float32)]
        for first in range(0, len(audio) // self.hop - 1, CHUNK):
            start = max(first - CONTEXT, 0)
            heard = audio[start * self.hop : (first + CHUNK + CONTEXT) * self.hop]
            inputs = self.features(heard, sampling_rate=self.rate, return_tensors="pt")
            chunks.append(self.model(**inputs).logits[0, first - start :][:CHUNK].numpy())
        return np.concatenate(chunks)


def cut_into_cues(words: list[Word], seconds_per_frame: float) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and (
            len(" ".join(it.text for it in [*cue, word])) > CUE_LETTERS
            or (word.end - cue[0].start) * seconds_per_frame > CUE_SECONDS
            or (word.start - cue[-1].end) * seconds_per_frame > CUE_PAUSE
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def to_subrip(words: list[Word], seconds_per_frame: float) -> str:
    def clock(frame: int) -> str:
        seconds, thousandths = divmod(round(1000 * frame * seconds_per_frame), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02},{thousandths:03}"

    return "".join(
        f"{number}\n{clock(cue[0].start)} --> {clock(cue[-1].end)}\n"
        f"{html.escape(' '.join(word.text for word in cue), quote=False)}\n\n"
        for number, cue in enumerate(cut_into_cues(words, seconds_per_frame), 1)
    )


def transcribe(args: argparse.Namespace) -> None:
    require("soundfile", "torch", "transformers", extra="speech", purpose="This example")
    import soundfile

    with args.audio.open("rb") as file:
        try:
            audio, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{args.audio}: {error.error_string} Try WAV or FLAC.") from None
    lm, recogniser = args.lm and NgramModel.load(args.lm), Recogniser(args.model)
    decoder = CTCDecoder(recogniser.labels, blank=recogniser.blank, lm=lm, beam=args.beam)
    decoder.stream(hotwords=args.hotwords)  # refuses a bad hotword before the slow part
    logits = recogniser.logits(resample_poly(audio.mean(1), recogniser.rate, rate))
    ((best,),) = decoder(Ragged.from_list([logits]), hotwords=args.hotwords)

    step = recogniser.hop / recogniser.rate
    print(f"{best.text}\n\n   start      end  confidence")
    for text, start, end, confidence in best.words:
        print(f"{start * step:8.2f} {end * step:8.2f} {confidence:11.2f}  {text}")
    if args.subtitles:
        with args.subtitles.open("x", encoding="utf-8") as subtitles:
            subtitles.write(to_subrip(best.words, step))
    else:
        print(f"\n{to_subrip(best.words, step)}", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", type=Path, help="WAV, FLAC, Ogg or MP3, at any rate")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="a name or a folder")
    parser.add_argument("--lm", type=Path, help="an ARPA or KenLM file, in the model's letter case")
    parser.add_argument("--hotwords", type=Path, default=(), help="a word or phrase on each line")
    parser.add_argument("--beam", type=int, default=100)
    parser.add_argument("--subtitles", type=Path, help="write them to this new .srt file")
    args = parser.parse_args()
    if (file := args.subtitles) and (os.path.lexists(file) or not file.parent.is_dir()):
        parser.error(f"--subtitles must name a new file in a folder that exists, but is {file}")
    try:
        transcribe(args)
    except (ModuleNotFoundError, OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
