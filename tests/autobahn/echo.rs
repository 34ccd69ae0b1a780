//! With no argument, an echo server that prints its port. With URLs, an echo client of each in turn.

use std::net::TcpListener;

use flow::internals::{echo_as_client, echo_as_server};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Many cases end by dropping the connection. The suite's report is the verdict.
    let note = |error| eprintln!("{error}");
    if std::env::args().len() > 1 {
        for url in std::env::args().skip(1) {
            echo_as_client(&url.parse()?).unwrap_or_else(note);
        }
        return Ok(());
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?.port());
    loop {
        let (stream, _) = listener.accept()?;
        std::thread::spawn(move || echo_as_server(&stream).unwrap_or_else(note));
    }
}
