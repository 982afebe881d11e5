//! Who is on the other end of a request, seen through the proxies that the operator trusts.

use std::net::IpAddr;

use axum::http::HeaderMap;
use ipnet::IpNet;

/// The other end of the connection. Whoever serves the router puts it in each request's extensions.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub address: IpAddr,
}

/// In the extensions of each request that reaches a handler.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub address: IpAddr,
}

impl Client {
    pub fn behind(peer: Peer, headers: &HeaderMap, proxies: &[IpNet]) -> Self {
        let trusted = |address: IpAddr| proxies.iter().any(|range| range.contains(&address));
        let mut client = Self { address: peer.address.to_canonical() };
        if !trusted(client.address) {
            return client;
        }
        // Each proxy appends its own peer. What stands before the first stranger is that stranger's claim.
        for hop in last_first(headers, "x-forwarded-for") {
            let with_port = || hop.parse().map(|address: std::net::SocketAddr| address.ip());
            let Ok(address) = hop.parse().or_else(|_| with_port()) else { break };
            client.address = IpAddr::to_canonical(&address);
            if !trusted(client.address) {
                break;
            }
        }
        client
    }
}

fn last_first<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> {
    let lines = headers.get_all(name).into_iter().rev();
    lines.flat_map(|line| line.to_str().unwrap_or_default().rsplit(',')).map(str::trim)
}
