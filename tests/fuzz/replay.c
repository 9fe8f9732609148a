/* Stands in for libFuzzer: gives the target each file named. */
#include "target.h"

int main(int argc, char **argv)
{
    static uint8_t data[1 << 16];
    EXPECT(argc > 1);
    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rb");
        EXPECT(file);
        size_t size = fread(data, 1, sizeof data, file);
        fclose(file);
        fprintf(stderr, "%s\n", argv[i]);
        LLVMFuzzerTestOneInput(data, size);
    }
    return 0;
}
