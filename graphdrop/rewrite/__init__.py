"""What a pass is written with: rules, and what they may ask about the program."""

from graphdrop.rewrite.rules import IN_A_GRADIENT as IN_A_GRADIENT
from graphdrop.rewrite.rules import Rule as Rule
from graphdrop.rewrite.rules import Skip as Skip
from graphdrop.rewrite.rules import Skipped as Skipped
from graphdrop.rewrite.rules import analysis as analysis
from graphdrop.rewrite.rules import is_private as is_private
from graphdrop.rewrite.rules import program_of as program_of
from graphdrop.rewrite.rules import rebuilt as rebuilt
from graphdrop.rewrite.rules import rule as rule
