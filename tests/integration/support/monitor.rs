//! What a daemon's HTTP server answers.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::{Lake, eventually};

pub struct Monitor {
    pub address: String,
}

impl Monitor {
    pub const CONFIG: &str = "[http]\nlisten = \"127.0.0.1:0\"";

    /// Of the daemon that writes this lake's log.
    pub fn of(lake: &Lake) -> Self {
        let address = || Some(lake.log().split_once("status page at http://")?.1.split_once('\n')?.0.to_string());
        eventually("the HTTP server", || address().is_some());
        Self { address: address().unwrap() }
    }

    /// The status and the body.
    pub fn get(&self, path: &str) -> (u16, String) {
        let answer = self.answer(path, "");
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// The whole answer to a request with these lines of headers.
    pub fn answer(&self, path: &str, headers: &str) -> String {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        answer
    }

    pub fn json(&self, path: &str) -> Value {
        serde_json::from_str(&self.get(path).1).unwrap()
    }

    /// Waits until `/api/tables` lists exactly these, as in `"a:running b:stopped"`.
    pub fn wait_for_states(&self, expected: &str) {
        let state = |table: &Value| format!("{}:{}", table["name"], table["state"]).replace('"', "");
        eventually(expected, || {
            Vec::from_iter(self.json("/api/tables").as_array().unwrap().iter().map(state)).join(" ") == expected
        });
    }

    /// `series` is spelled as in the scrape, without `varved_`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let start = format!("varved_{series} ");
        self.get("/metrics").1.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
    }

    /// The metric of the table `t`.
    pub fn of_t(&self, name: &str) -> Option<f64> {
        self.metric(&format!("{name}{{table=\"t\"}}"))
    }
}
