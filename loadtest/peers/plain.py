"""Ultralytics behind FastAPI, with SAHI for frames. Run with uvicorn and several workers."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import cv2
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from loadtest.peers.weights import decode_image, predict_batch, predict_sliced

app = FastAPI()
_model_thread = ThreadPoolExecutor(1)  # a YOLO object is not thread-safe


@app.post("/tile")
async def predict_tile(request: Request) -> JSONResponse:
    image = await asyncio.to_thread(decode_image, await request.body())
    return JSONResponse((await asyncio.wrap_future(_model_thread.submit(predict_batch, [image])))[0])


@app.post("/frame")
async def predict_frame(request: Request) -> JSONResponse:
    file = await request.body()
    future = _model_thread.submit(lambda: predict_sliced(decode_image(file, cv2.IMREAD_COLOR_RGB)))
    return JSONResponse(await asyncio.wrap_future(future))
