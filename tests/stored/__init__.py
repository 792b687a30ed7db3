"""What a user has stored, in each released format. An archive is never rewritten: a new format adds one.

`python -m tests.stored NAME` writes NAME.tar.xz here, in today's formats.
Each `-fusion` archive holds a tiny teacher, and the model folder that the `fusion` recipe made of it in that format.
"""
