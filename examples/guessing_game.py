"""An environment with several turns, in the form that both TRL and Anabranch take.

    python examples/guessing_game.py [MODEL]

The model must find a hidden number with as few guesses as it can. It needs a chat template with tools, or a cold start.
"""

import random
import sys


class GuessingGame:
    def reset(self, seed: int, **row) -> str:
        self.secret = random.Random(seed).randint(1, 8)
        self.guesses: list[int] = []
        return "I have a number from 1 to 8. Find it with the tool guess, one guess at a time, until a guess is right."

    def guess(self, number: int) -> str:
        """Guess the hidden number.

        Args:
            number: A whole number from 1 to 8.
        """
        self.guesses.append(number)
        if number == self.secret:
            return "Right."
        return f"Wrong. The number is {'higher' if number < self.secret else 'lower'} than {number}. Guess again."

    def get_reward(self) -> float:
        return 1 / len(self.guesses) if self.secret in self.guesses else 0.0


def main(model: str = "HuggingFaceTB/SmolLM3-3B") -> None:
    import anabranch

    recipe = {
        "environment": GuessingGame,
        "model": {
            "name": model,
            "precision": "bf16",
            "lora": {"rank": 16},
            "prompt": {"chat_arguments": {"enable_thinking": False}},
        },
        "sampling": {"max_tokens": 320, "max_calls": 5},
        "stage": [
            {
                "kind": "grpo",
                "data": [{"seed": n} for n in range(100)],
                "steps": 2,
                "batch": 1,
                "samples": 4,
                "lr": 1e-5,
            }
        ],
    }
    example = anabranch.run(recipe, out="runs/guessing-game").example
    print(example.text, example.reward, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
