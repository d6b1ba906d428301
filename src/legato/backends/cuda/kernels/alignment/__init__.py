"""The CTC and transducer losses."""
