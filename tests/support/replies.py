"""The ways in which models write a final answer."""

WRAPPINGS = [
    "X",
    "$X$",
    r"\boxed{X}",
    r"Two tries gave 11 and 12. So it is $\boxed{X}$, as 3 checks confirm.",
    "Therefore\n\\[\n\\boxed{X}\n\\]",
    r"First try: \boxed{77}. That forgot the tax, so the answer is \boxed{X}.",
    "<answer>X</answer>",
    "<think>Is it \\boxed{77}?</think>\n<answer>\nX\n</answer>",
    r"<answer>\(X\)</answer>",
    r"<answer>The answer is $X$.</answer>",
    "#### Step 1\nAdd 11 and 12.\n#### X",
    "Answer: X",
    "I added 11 and 12.\nAnswer: X\nI checked it 3 times.",
    "**Final answer:** X",
    "**Answer: X**",
    "### Final Answer\n$$\nX\n$$",
    "After 3 steps, the answer is X.",
    "The answer is **X**.",
    "Final Answer: The final answer is $X$. I hope it is correct.",
    r"The answer is \( X \), because step 3 says so.",
]


def wrapped(answer):
    return [wrapping.replace("X", answer) for wrapping in WRAPPINGS]


def change_a_digit(text, rng):
    place = rng.choice([place for place, character in enumerate(text) if character.isdigit()])
    return text[:place] + rng.choice("23456789".replace(text[place], "")) + text[place + 1 :]
