"""Compares the answers in a CSV file that `blockq run` wrote with a column of known answers.

python compare.py labelled.csv sentiment expected
"""

import csv
import sys


def main(path: str, answer_column: str, known_column: str) -> None:
    # blockq starts a CSV file with a byte-order mark, for Excel.
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    wrong = [row for row in rows if row[answer_column].strip() != row[known_column]]
    for row in wrong:
        answer = row[answer_column].strip() or row["error_code"]
        print(f"{row['id']:>2}  {answer}, not {row[known_column]}: {row['text']}")
    print(f"{len(rows) - len(wrong)} of {len(rows)} are right")


if __name__ == "__main__":
    main(*sys.argv[1:])
