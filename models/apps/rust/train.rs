//! Trains the bundle of make_bundle.py for 100 more steps:
//! rustc --edition 2024 -L LIBRARIES train.rs && ./train BUNDLE
use std::error::Error;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

#[link(name = "onnxruntime")]
unsafe extern "system" {
    fn OrtGetApiBase() -> *const c_void;
}

#[link(name = "onnx_poolgrad")]
unsafe extern "C" {
    fn poolgrad_open(runtime: *const c_void, bundle: *const c_char, threads: c_int) -> *mut c_void;
    fn poolgrad_feed(
        trainer: *mut c_void,
        name: *const c_char,
        onnx_type: c_int,
        dims: *const i64,
        rank: usize,
        data: *const c_void,
    ) -> c_int;
    fn poolgrad_step(trainer: *mut c_void, loss: &mut f32) -> c_int;
    fn poolgrad_steps(trainer: *mut c_void, steps: &mut i64) -> c_int;
    fn poolgrad_evaluate(trainer: *mut c_void, loss: &mut f32, accuracy: &mut f32) -> c_int;
    fn poolgrad_save(trainer: *mut c_void) -> c_int;
    fn poolgrad_close(trainer: *mut c_void);
    fn poolgrad_last_error() -> *const c_char;
}

const FLOAT: c_int = 1;
const INT64: c_int = 7;

struct Trainer(*mut c_void);

impl Trainer {
    fn feed<T>(&self, name: &CStr, onnx_type: c_int, dims: &[i64], data: &[T]) -> Result<(), String> {
        assert_eq!(dims.iter().product::<i64>(), data.len() as i64);
        check(unsafe { poolgrad_feed(self.0, name.as_ptr(), onnx_type, dims.as_ptr(), dims.len(), data.as_ptr().cast()) })
    }
}

impl Drop for Trainer {
    fn drop(&mut self) {
        unsafe { poolgrad_close(self.0) }
    }
}

fn check(status: c_int) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(unsafe { CStr::from_ptr(poolgrad_last_error()) }.to_string_lossy().into()),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let bundle = CString::new(std::env::args().nth(1).ok_or("usage: train BUNDLE")?)?;
    let trainer = Trainer(unsafe { poolgrad_open(OrtGetApiBase(), bundle.as_ptr(), 1) });
    check(trainer.0.is_null().into())?;

    let (mut first, mut loss, mut accuracy) = (0, 0.0, 0.0);
    check(unsafe { poolgrad_steps(trainer.0, &mut first) })?;
    for step in first..first + 100 {
        let x: Vec<f32> = (64 * step..64 * step + 64).map(|n| (n * n % 101 - 50) as f32 / 64.0).collect();
        let largest = |row: &[f32]| (1..3).fold(0, |best, i| if row[i] > row[best] { i } else { best }) as i64;
        let labels: Vec<i64> = x.chunks(4).map(largest).collect();
        trainer.feed(c"x", FLOAT, &[16, 4], &x)?;
        trainer.feed(c"labels", INT64, &[16], &labels)?;
        check(unsafe { poolgrad_step(trainer.0, &mut loss) })?;
    }
    check(unsafe { poolgrad_evaluate(trainer.0, &mut loss, &mut accuracy) })?;
    check(unsafe { poolgrad_save(trainer.0) })?;
    println!("step {}: loss {loss:.4}, accuracy {accuracy:.2}", first + 100);
    Ok(())
}
