"""LangChain's usual recipe for a folder: loaders, a splitter, an embedder and a store."""

import sys

from langchain_community.document_loaders import (
    BSHTMLLoader,
    DirectoryLoader,
    Docx2txtLoader,
    PyPDFLoader,
    TextLoader,
)
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_huggingface import HuggingFaceEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter
from transformers import AutoTokenizer

LOADERS = {
    "md": TextLoader,
    "txt": TextLoader,
    "html": BSHTMLLoader,
    "pdf": PyPDFLoader,
    "docx": Docx2txtLoader,
}


def main(folder, model, tokens):
    documents = [
        document
        for ending, loader in LOADERS.items()
        for document in DirectoryLoader(folder, f"**/*.{ending}", loader_cls=loader).load()
    ]
    splitter = RecursiveCharacterTextSplitter.from_huggingface_tokenizer(
        AutoTokenizer.from_pretrained(model), chunk_size=int(tokens), chunk_overlap=0
    )
    store = InMemoryVectorStore(HuggingFaceEmbeddings(model_name=model))
    print(len(store.add_documents(splitter.split_documents(documents))))


if __name__ == "__main__":
    main(*sys.argv[1:])
