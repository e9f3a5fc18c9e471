// Trains the bundle of make_bundle.py for 100 more steps: dotnet run -- BUNDLE
using System.Runtime.InteropServices;
using static Native;

const int Float = 1, Int64 = 7;

nint trainer = poolgrad_open(OrtGetApiBase(), args[0], 1);
Check(trainer == 0 ? 1 : 0);
try
{
    Check(poolgrad_steps(trainer, out long step));
    for (long end = step + 100; step < end; step++)
    {
        float[] x = Enumerable.Range(0, 64).Select(i => 64 * step + i).Select(n => (n * n % 101 - 50) / 64f).ToArray();
        long[] labels = x.Chunk(4).Select(row => (long)Array.IndexOf(row, row[..3].Max())).ToArray();
        Check(poolgrad_feed(trainer, "x", Float, [16, 4], 2, x));
        Check(poolgrad_feed(trainer, "labels", Int64, [16], 1, labels));
        Check(poolgrad_step(trainer, out _));
    }
    Check(poolgrad_evaluate(trainer, out float loss, out float accuracy));
    Check(poolgrad_save(trainer));
    Console.WriteLine($"step {step}: loss {loss:F4}, accuracy {accuracy:F2}");
}
finally
{
    poolgrad_close(trainer);
}

static class Native
{
    const string Library = "onnx_poolgrad";
    const UnmanagedType Utf8 = UnmanagedType.LPUTF8Str;

    public static void Check(int status)
    {
        if (status != 0) throw new InvalidOperationException(Marshal.PtrToStringUTF8(poolgrad_last_error()));
    }

    [DllImport("onnxruntime")] public static extern nint OrtGetApiBase();
    [DllImport(Library)] public static extern nint poolgrad_open(nint runtime, [MarshalAs(Utf8)] string bundle, int threads);
    [DllImport(Library)] public static extern int poolgrad_feed(nint trainer, [MarshalAs(Utf8)] string name, int type, long[] dims, nuint rank, float[] data);
    [DllImport(Library)] public static extern int poolgrad_feed(nint trainer, [MarshalAs(Utf8)] string name, int type, long[] dims, nuint rank, long[] data);
    [DllImport(Library)] public static extern int poolgrad_step(nint trainer, out float loss);
    [DllImport(Library)] public static extern int poolgrad_steps(nint trainer, out long steps);
    [DllImport(Library)] public static extern int poolgrad_evaluate(nint trainer, out float loss, out float accuracy);
    [DllImport(Library)] public static extern int poolgrad_save(nint trainer);
    [DllImport(Library)] public static extern void poolgrad_close(nint trainer);
    [DllImport(Library)] static extern nint poolgrad_last_error();
}
