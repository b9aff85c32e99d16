from image_transformer.commands.main import main

if __name__ == "__main__":
    main()
