//! Calls each version of cuCtxCreate by its symbol, as a binding does, with no cuda.h to rename it.
//! Prints what an allocation and a round trip give in each context.
use std::os::raw::c_void;
use std::ptr::null_mut;

type Context = *mut c_void;

#[link(name = "cuda")]
extern "C" {
    fn cuInit(flags: u32) -> i32;
    fn cuCtxCreate(context: *mut Context, flags: u32, device: i32) -> i32;
    fn cuCtxCreate_v2(context: *mut Context, flags: u32, device: i32) -> i32;
    fn cuCtxCreate_v3(
        context: *mut Context,
        affinities: *mut c_void,
        count: i32,
        flags: u32,
        device: i32,
    ) -> i32;
    fn cuCtxCreate_v4(context: *mut Context, options: *mut c_void, flags: u32, device: i32) -> i32;
    fn cuCtxDestroy_v2(context: Context) -> i32;
    fn cuMemAlloc_v2(address: *mut u64, size: usize) -> i32;
    fn cuMemsetD32_v2(address: u64, value: u32, count: usize) -> i32;
    fn cuMemcpyDtoH_v2(to: *mut u32, from: u64, size: usize) -> i32;
}

unsafe fn create(version: u32) -> Context {
    let mut context = null_mut();
    let result = match version {
        1 => cuCtxCreate(&mut context, 0, 0),
        2 => cuCtxCreate_v2(&mut context, 0, 0),
        3 => cuCtxCreate_v3(&mut context, null_mut(), 0, 0, 0),
        _ => cuCtxCreate_v4(&mut context, null_mut(), 0, 0),
    };
    assert_eq!(result, 0, "version {} of cuCtxCreate", version);
    context
}

unsafe fn round_trip(value: u32) -> Result<u32, i32> {
    let (mut address, mut back) = (0, 0);
    let result = cuMemAlloc_v2(&mut address, 4);
    if result != 0 {
        return Err(result);
    }
    assert_eq!(cuMemsetD32_v2(address, value, 1), 0);
    assert_eq!(cuMemcpyDtoH_v2(&mut back, address, 4), 0);
    Ok(back)
}

fn main() {
    unsafe {
        assert_eq!(cuInit(0), 0);
        for version in 1..=4 {
            let context = create(version);
            println!("{} {:?}", version, round_trip(version * 10));
            assert_eq!(cuCtxDestroy_v2(context), 0);
        }
    }
}
