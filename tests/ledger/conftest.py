from tests.support.ledgers import db, location, postgres

__all__ = ["db", "location", "postgres"]
