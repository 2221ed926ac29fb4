// Sampling.
#pragma once

// top_logits deals the vocabulary into groups by id modulo LOGIT_GROUPS.
constexpr int LOGIT_GROUPS = 128;
constexpr int BEST_PER_GROUP = 6;

constexpr int DRAW_ROWS = 16;  // of one launch, at most

// What happens to one token's logit, in the order of the fields.
struct TokenPenalty {
    int id;
    float bias;       // is added
    float repeat;     // divides a positive logit, and multiplies a negative one
    float deduction;  // is subtracted: the presence and frequency penalties together
};

struct PenalizeArgs {
    float* logits;
    const void* penalties;  // [count] of TokenPenalty, with distinct ids
    int count;
};

// The best logits of each group, in falling order with ties to the lower id: an argmax, and
// usually all that sampling needs. A group's mass is the sum of exp((logit - its best) *
// sharpness).
struct TopLogitsArgs {
    const float* logits;  // [rows, vocabulary]
    int* ids;             // [rows, LOGIT_GROUPS, BEST_PER_GROUP]; -1 past the group's size
    float* best;          // [rows, LOGIT_GROUPS, BEST_PER_GROUP]
    float* masses;        // [rows, LOGIT_GROUPS]
    int rows;
    int vocabulary;
    float sharpness;
};

// Draws each row's token from what top_logits left: top-k, top-p, then min-p. The *leaders* are
// those that rank at or above the last listed one of every group, so that no unlisted token is
// among them.
struct DrawArgs {
    const int* ids;
    const float* best;
    const float* masses;
    int* tokens;         // [rows]: each a token, or one of the two below
    float* best_shares;  // optional: [rows], the probability of the best token before any cut
    int rows;
    int vocabulary;
    int top_k;  // from 1 to `vocabulary`
    float sharpness;
    float top_p;
    float min_p;
    float chances[DRAW_ROWS];  // from 0 to 1
};

constexpr int PAST_THE_LEADERS = -1;
constexpr int NOT_A_NUMBER = -2;
