//! The same as caller.c. The suite `callers` puts the call in place of the word in capitals.
use std::{env, fs, io::Read, mem::size_of, slice, time::Instant};

fn status_bytes(key: &str) -> i64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix(key));
    line.map_or(0, |line| line.trim_end_matches("kB").trim().parse::<i64>().unwrap() * 1024)
}

fn bytes_of<T>(items: &mut [T]) -> &mut [u8] {
    unsafe { slice::from_raw_parts_mut(items.as_mut_ptr().cast(), std::mem::size_of_val(items)) }
}

fn filled<T: Clone + Default>(count_bytes: usize) -> Vec<T> {
    let mut items = vec![T::default(); count_bytes / size_of::<T>()];
    bytes_of(&mut items).fill(1);
    items
}

fn contents<T: Clone + Default>(path: &String) -> Vec<T> {
    let mut items = filled(fs::metadata(path).unwrap().len() as usize);
    fs::File::open(path).unwrap().read_exact(bytes_of(&mut items)).unwrap();
    items
}

fn main() {
    let words: Vec<String> = env::args().collect();
    let (seconds, mut best) = (words[1].parse::<f64>().unwrap(), f64::INFINITY);
    let inputs: Vec<_> = words[3..].iter().map(contents).collect();
    let mut result = filled(words[2].parse().unwrap());

    let (before, start, mut calls) = (status_bytes("VmRSS:"), Instant::now(), 0);
    while calls < 2 || start.elapsed().as_secs_f64() < seconds {
        let began = Instant::now();
        CALL.unwrap();
        best = best.min(began.elapsed().as_secs_f64());
        calls += 1;
    }
    println!("{best:.9} {}", status_bytes("VmHWM:") - before);
    fs::write("result.bin", bytes_of(&mut result)).unwrap();
}
