// Trains the bundle of make_bundle.py for 100 more steps, on Java 22 or later:
// java --enable-native-access=ALL-UNNAMED Train.java BUNDLE
import static java.lang.foreign.ValueLayout.*;

import java.lang.foreign.*;
import java.lang.invoke.MethodHandle;
import java.util.Locale;

public class Train {
    static {
        System.loadLibrary("onnxruntime");
        System.loadLibrary("onnx_poolgrad");
    }

    static final int FLOAT = 1, INT64 = 7;
    static final MethodHandle
        RUNTIME = find("OrtGetApiBase", ADDRESS),
        OPEN = find("poolgrad_open", ADDRESS, ADDRESS, ADDRESS, JAVA_INT),
        FEED = find("poolgrad_feed", JAVA_INT, ADDRESS, ADDRESS, JAVA_INT, ADDRESS, JAVA_LONG, ADDRESS),
        STEP = find("poolgrad_step", JAVA_INT, ADDRESS, ADDRESS),
        STEPS = find("poolgrad_steps", JAVA_INT, ADDRESS, ADDRESS),
        EVALUATE = find("poolgrad_evaluate", JAVA_INT, ADDRESS, ADDRESS, ADDRESS),
        SAVE = find("poolgrad_save", JAVA_INT, ADDRESS),
        CLOSE = find("poolgrad_close", null, ADDRESS),
        LAST_ERROR = find("poolgrad_last_error", ADDRESS);

    static MethodHandle find(String name, MemoryLayout result, MemoryLayout... arguments) {
        var signature = result == null ? FunctionDescriptor.ofVoid(arguments) : FunctionDescriptor.of(result, arguments);
        return Linker.nativeLinker().downcallHandle(SymbolLookup.loaderLookup().find(name).orElseThrow(), signature);
    }

    static void check(int status) throws Throwable {
        if (status == 0) return;
        var message = (MemorySegment) LAST_ERROR.invoke();
        throw new IllegalStateException(message.reinterpret(Integer.MAX_VALUE).getString(0));
    }

    static void train(MemorySegment trainer, long step) throws Throwable {
        float[] x = new float[64];
        long[] labels = new long[16];
        for (int i = 0; i < 64; i++) {
            x[i] = ((64 * step + i) * (64 * step + i) % 101 - 50) / 64f;
            if (i % 4 < 3 && x[i] > x[i - i % 4 + (int) labels[i / 4]]) labels[i / 4] = i % 4;
        }
        try (Arena arena = Arena.ofConfined()) {
            var dims = arena.allocateFrom(JAVA_LONG, 16, 4);
            check((int) FEED.invoke(trainer, arena.allocateFrom("x"), FLOAT, dims, 2L, arena.allocateFrom(JAVA_FLOAT, x)));
            check((int) FEED.invoke(trainer, arena.allocateFrom("labels"), INT64, dims, 1L, arena.allocateFrom(JAVA_LONG, labels)));
            check((int) STEP.invoke(trainer, MemorySegment.NULL));
        }
    }

    public static void main(String[] arguments) throws Throwable {
        Arena arena = Arena.ofAuto();
        var trainer = (MemorySegment) OPEN.invoke((MemorySegment) RUNTIME.invoke(), arena.allocateFrom(arguments[0]), 1);
        check(trainer.address() == 0 ? 1 : 0);
        try {
            MemorySegment steps = arena.allocate(JAVA_LONG), loss = arena.allocate(JAVA_FLOAT), accuracy = arena.allocate(JAVA_FLOAT);
            check((int) STEPS.invoke(trainer, steps));
            long step = steps.get(JAVA_LONG, 0);
            for (long end = step + 100; step < end; step++) train(trainer, step);
            check((int) EVALUATE.invoke(trainer, loss, accuracy));
            check((int) SAVE.invoke(trainer));
            System.out.printf(Locale.ROOT, "step %d: loss %.4f, accuracy %.2f%n", step, loss.get(JAVA_FLOAT, 0), accuracy.get(JAVA_FLOAT, 0));
        } finally {
            CLOSE.invoke(trainer);
        }
    }
}
