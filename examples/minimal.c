#include <shardwise/shardwise.h>
#include <stdio.h>
#define TRY(call) \
  if ((call) != SW_OK) return fprintf(stderr, "%s\n", sw_last_error()), 1
int main(void) {  // shardwise run -n 2 -- ./minimal
  sw_comm* comm;
  sw_engine* engine;
  float* w;
  const sw_param param = {.name = "w", .dtype = SW_F32};  // One scalar, 0 at first.
  TRY(sw_comm_create(NULL, &comm));
  TRY(sw_engine_create(comm, &param, 1, sizeof param, NULL, &engine));  // ZeRO-2 with AdamW.
  TRY(sw_engine_weights(engine, 0, (void**)&w));
  for (int step = 0; step < 2000; ++step) {
    const float grad = *w - (float)sw_comm_rank(comm);  // Each rank pulls w toward its number.
    TRY(sw_engine_add_grad(engine, 0, &grad, SW_F32, NULL));
    TRY(sw_engine_backward_end(engine, NULL));
    TRY(sw_engine_step(engine, NULL, NULL));
  }
  printf("w = %.2f\n", *w);
}
