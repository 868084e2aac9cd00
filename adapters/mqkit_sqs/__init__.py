"""Amazon SQS for mqkit, with SNS for topics."""

from mqkit_sqs.adapter import SQSAdapter

__all__ = ["SQSAdapter"]
