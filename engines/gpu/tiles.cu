// The kernels that run before and after the TensorRT engine.
//
// cut_tiles fills the engine's input from decoded frames. It resamples as engines/pixels.py does on the CPU: bilinear
// interpolation when enlarging, and the mean over the covered area when reducing.

struct TileSpec {  // TILE_SPEC in execution_stream.py
    const unsigned char* pixels;
    int width, height;                // of the frame
    int scaled_width, scaled_height;  // of the image that it stands for
    int left, top;                    // of the tile, in that image
    float confidence;                 // the minimum score of a candidate
};

// The span of frame pixels that one scaled pixel averages. One pixel wide, it is bilinear interpolation.
__device__ static void get_span(int position, int size, int scaled_size, int* first, float* start, float* end) {
    double step = (double)size / scaled_size;
    double centre = (position + 0.5) * step, radius = step > 1.0 ? step / 2 : 0.5;
    double low = centre - radius > 0 ? centre - radius : 0, high = centre + radius < size ? centre + radius : size;
    *first = (int)low;
    *start = (float)(low - *first);
    *end = (float)(high - *first);
}

extern "C" __global__ void cut_tiles(const TileSpec* specs, unsigned char* tiles, int tile_width, int tile_height) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (column >= tile_width || row >= tile_height) return;
    const TileSpec spec = specs[blockIdx.z];
    unsigned char* out = tiles + 3 * (((size_t)blockIdx.z * tile_height + row) * tile_width + column);
    int x = spec.left + column, y = spec.top + row;

    if (x < 0 || y < 0 || x >= spec.scaled_width || y >= spec.scaled_height) {
        out[0] = out[1] = out[2] = PADDING_VALUE;
    } else if (spec.width == spec.scaled_width && spec.height == spec.scaled_height) {
        const unsigned char* in = spec.pixels + 3 * ((size_t)y * spec.width + x);
        for (int band = 0; band < 3; band++) out[band] = in[band];
    } else {
        int first_x, first_y;
        float start_x, end_x, start_y, end_y, sums[3] = {0, 0, 0};
        get_span(x, spec.width, spec.scaled_width, &first_x, &start_x, &end_x);
        get_span(y, spec.height, spec.scaled_height, &first_y, &start_y, &end_y);
        for (int j = 0; j < end_y; j++) {
            float weight_y = fminf(j + 1, end_y) - fmaxf(j, start_y);
            const unsigned char* in = spec.pixels + 3 * ((size_t)(first_y + j) * spec.width + first_x);
            for (int i = 0; i < end_x; i++) {
                float weight = weight_y * (fminf(i + 1, end_x) - fmaxf(i, start_x));
                for (int band = 0; band < 3; band++) sums[band] += weight * in[3 * i + band];
            }
        }
        float area = (end_x - start_x) * (end_y - start_y);
        for (int band = 0; band < 3; band++) out[band] = (unsigned char)(sums[band] / area + 0.5f);
    }
}

// count_candidates and copy_candidates select the anchors whose score is at least the tile's confidence. One block
// handles one tile, and each thread a consecutive range of its anchors. The rows keep the order of the anchors, because
// non-maximum suppression breaks ties by order.

#define ROW_LENGTH 6
#define SCORE_ROW 4

#define FOR_EACH_CANDIDATE(index)                                                                      \
    const float* tile_anchors = anchors + (size_t)blockIdx.x * ROW_LENGTH * anchor_count;              \
    const float confidence = specs[blockIdx.x].confidence;                                             \
    const int range = (anchor_count + blockDim.x - 1) / blockDim.x, start = threadIdx.x * range;       \
    for (int index = start; index < start + range && index < anchor_count; index++)                    \
        if (tile_anchors[SCORE_ROW * anchor_count + index] >= confidence)

extern "C" __global__ void count_candidates(
    const TileSpec* specs, const float* anchors, int anchor_count, int* range_counts
) {
    int count = 0;
    FOR_EACH_CANDIDATE(index) count++;
    range_counts[blockIdx.x * blockDim.x + threadIdx.x] = count;
}

extern "C" __global__ void copy_candidates(
    const TileSpec* specs, const float* anchors, int anchor_count, const int* range_counts, float* rows, int* row_counts
) {
    int row = 0;
    for (int earlier = 0; earlier < threadIdx.x; earlier++) row += range_counts[blockIdx.x * blockDim.x + earlier];
    FOR_EACH_CANDIDATE(index) {
        float* out = rows + ((size_t)blockIdx.x * anchor_count + row++) * ROW_LENGTH;
        for (int column = 0; column < ROW_LENGTH; column++) out[column] = tile_anchors[column * anchor_count + index];
    }
    if (threadIdx.x == blockDim.x - 1) row_counts[blockIdx.x] = row;
}
