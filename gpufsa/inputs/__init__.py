"""What a model is fed: tensor files, images and seeded data. Also files from the Hugging Face Hub."""
