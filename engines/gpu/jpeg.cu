// Validates the entropy-coded data of baseline JPEGs, because NVIDIA's decoders accept damaged data without an error.
//
// A scan is valid if every Huffman code exists, no block has over 64 coefficients, the restart markers are where the
// header says, and the last block is followed by the EOI marker. Huffman codes must be read in sequence, but a reader
// that starts at a wrong position soon falls into step with the true one. So the scan is split into chunks:
//
// 1. guess_states reads each chunk from an arbitrary state, which gives a guess of the state at the next chunk's start.
// 2. read_segments reads on from each guess until its state equals a later guess.
// 3. validate_scans follows those segments from the first, whose state is known, and adds up their blocks.
//
// A wrong guess is never on that path, so it cannot change the result. Each row of the grid handles one image.

#define MAX_SEGMENT_CHUNKS 32  // bounds the time of step 2; a scan that needs more is left to the CPU
#define FINISHED 0x7fffffff    // the position after the scan's last marker
#define SENTINEL 0x70747470u   // a pixel pattern that no flat colour has

struct HuffmanTable {          // _compile_table in jpeg_header.py
    unsigned int limits[16];   // by length - 1: the first 16-bit value that starts with a longer code
    int offsets[16];           // by length - 1: added to a code, the index of its symbol
    unsigned char symbols[256];
};

struct ScanLayout {  // _compile_layout in jpeg_header.py; the scan's bytes follow it
    int block_count, blocks_per_mcu, blocks_per_restart, unused;
    unsigned char components[16];  // of each block of an MCU
    HuffmanTable tables[3][2];     // by component: DC, then AC
};

struct ScanJob {  // SCAN_JOB in jpeg.py
    const ScanLayout* layout;
    unsigned int* last_pixels;  // the last two whole words of the decoded frame
    int scan_bytes, chunk_bytes, valid;
};

struct ReaderState {
    unsigned long long buffer;  // its low bit_count bits are unread
    int position, bit_count, block_index, coefficient_index;
};

struct Segment {
    int next_chunk, damaged, block_count, marker_count;
    int first_marker_block, first_marker_number;  // of its first restart marker
};

struct Chunk {  // _CHUNK_STATE_BYTES in jpeg.py
    ReaderState guess;
    Segment segment;
};

__device__ static void read_marker(const ScanLayout* layout, int code, ReaderState& state, Segment& segment) {
    const int padding = (1 << (state.bit_count & 7)) - 1, number = code - 0xD0;
    segment.damaged |= state.bit_count > 7 || (state.buffer & padding) != padding;
    segment.damaged |= state.block_index || state.coefficient_index;
    state = {0, state.position + 2, 0, 0, 0};
    if (number < 0 || number > 7) {
        segment.damaged |= code != 0xD9;
        state.position = FINISHED;
        return;
    }
    if (!segment.marker_count) segment.first_marker_block = segment.block_count, segment.first_marker_number = number;
    segment.damaged |= number != (segment.first_marker_number + segment.marker_count) % 8;
    segment.damaged |= segment.block_count - segment.first_marker_block
        != (long long)segment.marker_count * layout->blocks_per_restart;
    segment.marker_count++;
}

// Reads symbols until the state's position is at least `end`.
__device__ static void read_symbols(const ScanJob& job, int end, ReaderState& state, Segment& segment) {
    const ScanLayout* layout = job.layout;
    const unsigned char* scan = (const unsigned char*)(layout + 1);
    while (state.position != FINISHED) {
        int marker = 0;
        while (state.bit_count <= 32) {  // so the position depends only on the bits consumed, whoever reads them
            const bool at_end = state.position + 1 >= job.scan_bytes;
            const int byte = at_end ? 0xFF : scan[state.position];
            if (byte == 0xFF && (marker = at_end ? 0xFF : scan[state.position + 1])) break;
            state.buffer = state.buffer << 8 | byte;
            state.bit_count += 8;
            state.position += byte == 0xFF ? 2 : 1;
        }
        if (state.position >= end) return;

        // The next 16 bits. Ones follow the last bit before a marker, as they do in an encoder's padding.
        const unsigned int bits = 0xFFFF & ~(~state.buffer << (48 - state.bit_count) >> 32);
        const bool is_ac = state.coefficient_index > 0;
        const HuffmanTable& table = layout->tables[layout->components[state.block_index]][is_ac];
        int length = 1;
        for (int index = 0; index < 16; index++) length += bits >= table.limits[index];
        const int symbol = length > 16 ? 0xFF : table.symbols[(bits >> (16 - length)) + table.offsets[length - 1]];
        const int size = symbol & 15, zero_run = symbol >> 4;
        if (length + size > state.bit_count) {
            read_marker(layout, marker, state, segment);
            continue;
        }
        state.bit_count -= length + size;

        const bool ends_block = is_ac && !size && zero_run != 15;
        segment.damaged |= size > 10 + !is_ac || (zero_run && (ends_block || !is_ac));
        state.coefficient_index = ends_block ? 64 : state.coefficient_index + zero_run + 1;
        if (state.coefficient_index >= 64) {
            segment.damaged |= state.coefficient_index > 64;
            segment.block_count++;
            state.coefficient_index = 0;
            state.block_index = state.block_index + 1 == layout->blocks_per_mcu ? 0 : state.block_index + 1;
        }
    }
}

extern "C" __global__ void guess_states(const ScanJob* jobs, Chunk* all_chunks, int max_chunks) {
    const ScanJob job = jobs[blockIdx.y];
    const int index = blockIdx.x * blockDim.x + threadIdx.x, start = index * job.chunk_bytes;
    if (start >= job.scan_bytes) return;
    ReaderState state = {0, index ? start - job.chunk_bytes : 0, 0, 0, 0};
    Segment ignored = {};
    read_symbols(job, start, state, ignored);
    all_chunks[blockIdx.y * max_chunks + index].guess = state;
}

extern "C" __global__ void read_segments(const ScanJob* jobs, Chunk* all_chunks, int max_chunks) {
    const ScanJob job = jobs[blockIdx.y];
    Chunk* chunks = all_chunks + blockIdx.y * max_chunks;
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index * job.chunk_bytes >= job.scan_bytes) return;
    ReaderState state = chunks[index].guess;
    Segment segment = {};
    for (int next = index + 1; !segment.next_chunk; next++) {
        read_symbols(job, next * job.chunk_bytes, state, segment);
        if (state.position == FINISHED) break;
        if (next - index > MAX_SEGMENT_CHUNKS || next * job.chunk_bytes >= job.scan_bytes) {
            segment.damaged = true;
            break;
        }
        const ReaderState guess = chunks[next].guess;
        if (state.position == guess.position && state.bit_count == guess.bit_count
            && state.block_index == guess.block_index && state.coefficient_index == guess.coefficient_index)
            segment.next_chunk = next;
    }
    chunks[index].segment = segment;
}

// Also writes the sentinel to the end of the frame, for verify_frames.
extern "C" __global__ void validate_scans(ScanJob* jobs, const Chunk* all_chunks, int max_chunks) {
    ScanJob& job = jobs[blockIdx.y];
    const long long total = job.layout->block_count, interval = job.layout->blocks_per_restart;
    int damaged = false, block_count = 0, marker_count = 0, index = 0;
    do {
        const Segment segment = all_chunks[blockIdx.y * max_chunks + index].segment;
        damaged |= segment.damaged;
        if (segment.marker_count) {
            damaged |= block_count + segment.first_marker_block != (marker_count + 1) * interval;
            damaged |= segment.first_marker_number != marker_count % 8;
        }
        block_count += segment.block_count;
        marker_count += segment.marker_count;
        index = segment.next_chunk;
    } while (index);
    job.valid = !damaged && block_count == total && marker_count == (total - 1) / interval;
    job.last_pixels[0] = job.last_pixels[1] = SENTINEL;
}

// A frame that still ends with the sentinel was skipped by the decoder, and holds an earlier image's pixels.
extern "C" __global__ void verify_frames(ScanJob* jobs) {
    ScanJob& job = jobs[blockIdx.y];
    job.valid &= job.last_pixels[0] != SENTINEL || job.last_pixels[1] != SENTINEL;
}
