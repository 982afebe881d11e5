//! Which addresses the service may connect to on a user's word.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::LazyLock,
};

use ipnet::IpNet;

/// IANA's special-purpose ranges that are not reachable from the whole internet, and multicast.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
     192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
     ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20"
        .split_whitespace()
        // Azure's host agent, a private service on a public address.
        .chain(["168.63.129.16/32"])
        .map(|range| range.parse().expect("a valid range"))
        .collect()
});

/// True for a public address, and for any other inside a range that the operator allows.
pub fn permits(address: IpAddr, allowed: &[IpNet]) -> bool {
    let address = match address {
        IpAddr::V6(v6) => embedded_ipv4(v6).map_or(address, IpAddr::V4),
        IpAddr::V4(_) => address,
    };
    let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
    within(allowed) || !within(&NOT_PUBLIC)
}

/// The IPv4 host that a mapped, NAT64 or 6to4 address really leads to.
fn embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let join = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Some(join(high, low)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(addresses: &str, allowed: &[&str], expected: bool) {
        let allowed: Vec<IpNet> = allowed.iter().map(|range| range.parse().unwrap()).collect();
        for address in addresses.split_whitespace() {
            assert_eq!(permits(address.parse().unwrap(), &allowed), expected, "{address}");
        }
    }

    #[test]
    fn only_public_addresses_pass_by_default() {
        let refused = "127.0.0.1 127.255.0.9 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254
            100.100.100.200 168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff02::1";
        check(refused, &[], false);
        check("1.1.1.1 172.15.255.255 172.32.0.0 100.128.0.1 223.255.255.255 2606:4700::1111", &[], true);
    }

    #[test]
    fn an_ipv4_address_inside_an_ipv6_one_is_judged_as_itself() {
        check(
            "::ffff:127.0.0.1 ::ffff:169.254.169.254 64:ff9b::10.0.0.1 2002:c0a8:101:: ::127.0.0.1",
            &[],
            false,
        );
        check("::ffff:1.1.1.1 64:ff9b::1.1.1.1 2002:101:101::", &[], true);
    }

    #[test]
    fn the_operator_opens_exactly_the_listed_ranges() {
        check("10.1.0.1 10.1.255.255 ::ffff:10.1.0.1 ::1 1.1.1.1", &["10.1.0.0/16", "::1/128"], true);
        check("10.2.0.1 127.0.0.1 169.254.169.254", &["10.1.0.0/16", "::1/128"], false);
    }
}
