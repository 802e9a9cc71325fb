"""The resources as typed models, and what follows from them alone. The CRDs are generated from here."""
