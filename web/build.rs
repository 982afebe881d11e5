fn main() {
    // `include_dir!` does not notice a change by itself.
    println!("cargo:rerun-if-changed=static");
}
