#include "table.h"

#include <stdio.h>
#include <stdlib.h>

static constexpr int CAPACITY = 2048;
static Opcode opcodes[CAPACITY];
static int count;

void Table::add(const char* name, const char* const* types, Handler run) const {
    if (count == CAPACITY) {
        abort();
    }
    Opcode& opcode = opcodes[count++];
    opcode.run = run;
    for (const char* letter = name; *letter; letter++) {
        if (*letter == '#') {
            strcat(opcode.name, suffix);
        } else {
            strncat(opcode.name, letter, 1);
        }
    }
    for (int i = 0; types && types[i]; i++) {
        strcat(opcode.signature, types[i]);
        strcat(opcode.signature, i == 0 ? "=" : " ");
    }
}

// At load, because the threads of two mock cards may ask for the table at the same time.
__attribute__((constructor)) static void define_all() {
    define_comparisons();
    define_control();
    define_conversions();
    define_cross_lane();
    define_float();
    define_integer();
    define_matrix();
    define_memory();
    define_packed();
    define_scalar();
}

extern "C" __attribute__((visibility("default"))) int rdna_opcodes(const Opcode** table) {
    *table = opcodes;
    return count;
}
