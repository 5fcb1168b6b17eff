/* Run m-symbol.json and m-0000.params on one row of four numbers, and print two scores.
   Build: cc serve.c $(opreg c-api --cflags) $(opreg c-api --libs) -o serve */
#include <opreg/c_api.h>
#include <stdio.h>
#include <string.h>

#define OK(call) if (call) return puts(MXGetLastError()), 1

int main(void) {
    uint32_t shape[] = {1, 4}, count, saved, named;
    float row[] = {1, 2, 3, 4}, scores[2];
    const char **wanted, **names;
    SymbolHandle symbol;
    CachedOpHandle model;
    NDArrayHandle data, *arrays, *outputs = NULL;
    int made;
    OK(MXNDArrayCreate(shape, 2, 1, 0, 0, 0, &data));
    OK(MXNDArraySyncCopyFromCPU(data, row, 4));
    OK(MXSymbolCreateFromFile("m-symbol.json", &symbol));
    OK(MXNDArrayLoad("m-0000.params", &saved, &arrays, &named, &names));
    OK(NNSymbolListInputNames(symbol, 0, &count, &wanted));
    NDArrayHandle inputs[count];
    for (uint32_t i = 0; i < count; i++) {
        inputs[i] = strcmp(wanted[i], "data") ? NULL : data;
        for (uint32_t j = 0; j < named; j++) /* Each name starts with "arg:" or "aux:". */
            if (!strcmp(names[j] + 4, wanted[i])) inputs[i] = arrays[j];
    }
    OK(MXCreateCachedOp(symbol, 0, NULL, NULL, &model, true));
    OK(MXInvokeCachedOp(model, (int)count, inputs, 1, 0, &made, &outputs, NULL));
    OK(MXNDArraySyncCopyToCPU(outputs[0], scores, 2));
    printf("%g %g\n", scores[0], scores[1]);
}
